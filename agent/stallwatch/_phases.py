"""The phases a worker can be in. At any moment it is in exactly one."""

DATA = "data"
FORWARD = "forward"
BACKWARD = "backward"
WAIT = "wait"  # for other ranks
OPTIMIZER = "optimizer"
EVAL = "eval"
SCATTER = "scatter"
REPLICATE = "replicate"
GATHER = "gather"
JOINING = "joining"  # a process group
GRAPH = "graph"  # a CUDA graph, replayed outside forward and backward
OTHER = "other"

COMPUTE = (FORWARD, BACKWARD, OPTIMIZER)
DATA_PARALLEL = (SCATTER, REPLICATE, GATHER)
WORK = (*COMPUTE, *DATA_PARALLEL, GRAPH)  # these take about as long in every step
WAITING = (WAIT, JOINING)
