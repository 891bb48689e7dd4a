// NCCL: a collective is a kernel that runs until every rank has launched the same one.
#define __CUDA_FP16_H__  // nccl.h includes these, which need headers that torch's wheels lack
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>
#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <set>
#include <vector>

#include "model.h"

constexpr size_t PAYLOAD = 64 << 10;  // larger messages take their time but carry no data
constexpr int64_t LATENCY_NS = 30 * US, BYTES_PER_NS = 20;

enum Kind { ALL_REDUCE, REDUCE, BROADCAST, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, SPLIT };

struct Call {
    Kind kind;
    size_t count;
    ncclDataType_t type;
    int root;
    ncclRedOp_t op;
};

struct Slot {
    std::atomic<uint64_t> number;
    Call call;
    int64_t at;
    char data[PAYLOAD];
};

struct Mailbox {
    std::atomic<uint64_t> sent, received;
    int64_t at;
    char data[PAYLOAD];
};

struct Member {
    int gpu, pid;
    std::atomic<bool> left;
};

struct Table {
    std::atomic<int> joined;
    Member members[MAX_GPUS];
    Slot slots[MAX_GPUS][2];
    Mailbox mail[MAX_GPUS][MAX_GPUS];
};

struct ncclComm {
    std::string id;
    Table *table;
    int size, rank, device;
    uint64_t issued = 0, splits = 0;
    std::atomic<uint64_t> finished{0}, meetings{0};
    std::atomic<int64_t> free_at{0};
    std::atomic<bool> aborted{false};
};

struct Transfer {
    ncclComm *comm;
    bool sends;
    char *buffer;
    size_t bytes;
    int peer;
    uint64_t number = 0;
};

static const char *last_error = "";
static thread_local ncclResult_t group_result = ncclSuccess;
static thread_local int group_depth = 0;
static thread_local std::vector<std::function<void()>> group;
static thread_local std::map<std::pair<int, cudaStream_t>, std::vector<Transfer>> group_transfers;

static size_t width(ncclDataType_t type) { return "114488248211"[type] - '0'; }

template <class Ready>
static bool await(ncclComm *comm, Ready ready) {
    for (int us = 100; !ready(); us = std::min(us + us / 8, 20000)) {
        if (comm->aborted) return false;
        usleep(us);
    }
    return true;
}

static void launch_on(int device, cudaStream_t stream, Work work) {
    int previous = current_device();
    cudaSetDevice(device);
    launch(stream, work, true);
    if (has_context(previous)) cudaSetDevice(previous);
}

template <class T>
static void fold(char *out, const char *in, size_t count, ncclRedOp_t op) {
    for (T *a = (T *)out, *b = (T *)in; count--; a++, b++)
        *a = op == ncclMax ? std::max(*a, *b) : op == ncclMin ? std::min(*a, *b) : *a + *b;
}

static void deliver(ncclComm *comm, Call call, int side, char *out) {
    size_t bytes = call.count * width(call.type);
    size_t mine = call.kind == REDUCE_SCATTER || call.kind == ALL_TO_ALL ? comm->rank * bytes : 0;
    for (int rank = 0; rank < comm->size; rank++) {
        const char *in = comm->table->slots[rank][side].data + mine;
        if (call.kind == ALL_GATHER || call.kind == ALL_TO_ALL)
            memcpy(out + rank * bytes, in, bytes);
        else if (call.kind == BROADCAST) {
            if (rank == call.root) memcpy(out, in, bytes);
        } else if (call.kind == REDUCE && comm->rank != call.root)
            return;
        else if (rank == 0)
            memcpy(out, in, bytes);
        else if (call.type == ncclFloat)
            fold<float>(out, in, call.count, call.op);
        else if (call.type == ncclInt64)
            fold<int64_t>(out, in, call.count, call.op);
        else if (call.type == ncclInt32)
            fold<int32_t>(out, in, call.count, call.op);
    }
}

// Ranks that disagree on the operation or its size wait for ever. Real NCCL may also return
// garbage.
static int64_t meet(ncclComm *comm, uint64_t number, Call call, const void *in, void *out,
                    int64_t at) {
    size_t bytes = call.count * width(call.type) *
                   (call.kind == REDUCE_SCATTER || call.kind == ALL_TO_ALL ? comm->size : 1);
    Slot &mine = comm->table->slots[comm->rank][number % 2];
    mine.call = call, mine.at = at;
    if (in && bytes <= PAYLOAD) memcpy(mine.data, in, bytes);
    mine.number = number;
    if (!await(comm, [] { return !has_fault("links-are-down"); })) return now_ns();
    for (int rank = 0; rank < comm->size; rank++) {
        Slot &other = comm->table->slots[rank][number % 2];
        auto agrees = [&] {
            return other.number == number && other.call.kind == call.kind &&
                   other.call.count == call.count && other.call.type == call.type;
        };
        if (!await(comm, agrees)) return now_ns();
        at = std::max(at, other.at);
    }
    if (out && bytes <= PAYLOAD) deliver(comm, call, number % 2, (char *)out);
    return at + LATENCY_NS + bytes / BYTES_PER_NS;
}

// A communicator's collectives run in the order of their launch, whatever their streams. A graph
// keeps its own order.
static ncclResult_t collective(ncclComm *comm, Call call, const void *in, void *out,
                               cudaStream_t stream) {
    cudaStreamCaptureStatus capture;
    cudaStreamIsCapturing(stream, &capture);
    ncclGroupStart();
    group.push_back([=, ticket = capture == cudaStreamCaptureStatusNone ? ++comm->issued : 0] {
        launch_on(comm->device, stream, [=](int64_t at) {
            await(comm, [&] { return comm->finished + 1 >= ticket; });
            comm->free_at = at =
                meet(comm, ++comm->meetings, call, in, out, std::max(at, comm->free_at.load()));
            comm->finished += ticket > 0;
            return at;
        });
    });
    return ncclGroupEnd();
}

// The sends and receives of one group advance together. A small send needs only an empty mailbox.
static int64_t exchange(std::vector<Transfer> open, int64_t at) {
    auto advance = [&](Transfer &t) {
        Mailbox &box = t.sends ? t.comm->table->mail[t.comm->rank][t.peer]
                               : t.comm->table->mail[t.peer][t.comm->rank];
        size_t bytes = t.bytes <= PAYLOAD ? t.bytes : 0;
        if (!t.sends) {
            if (box.sent == box.received) return false;
            memcpy(t.buffer, box.data, bytes), box.at = at = std::max(at, box.at), box.received++;
            return true;
        }
        if (!t.number && box.sent == box.received)
            memcpy(box.data, t.buffer, bytes), box.at = at, t.number = ++box.sent;
        if (!t.number || (t.bytes > PAYLOAD && box.received < t.number)) return false;
        return at = std::max(at, box.at), true;
    };
    await(open[0].comm, [&] { return std::erase_if(open, advance), open.empty(); });
    return at + LATENCY_NS;
}

static ncclResult_t transfer(Transfer t, cudaStream_t stream) {
    ncclGroupStart();
    group_transfers[{t.comm->device, stream}].push_back(t);
    return ncclGroupEnd();
}

static ncclComm *join(const std::string &id, int size, int rank, int device) {
    open_context(device);
    auto *comm =
        new ncclComm{id, (Table *)map_shared("nccl-" + id, sizeof(Table)), size, rank, device};
    comm->table->members[rank].gpu = physical_gpu(device),
    comm->table->members[rank].pid = getpid();
    return comm->table->joined++, comm;
}

static bool shares_a_gpu(ncclComm *comm) {
    std::set<int> gpus;
    for (int rank = 0; rank < comm->size; rank++) gpus.insert(comm->table->members[rank].gpu);
    return (int)gpus.size() < comm->size;
}

extern "C" {
ncclResult_t ncclGroupStart() { return group_depth++, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
    if (--group_depth) return ncclSuccess;
    for (auto &start : std::exchange(group, {})) start();
    for (auto &[on, transfers] : std::exchange(group_transfers, {}))
        launch_on(on.first, on.second,
                  [transfers = transfers](int64_t at) { return exchange(transfers, at); });
    return std::exchange(group_result, ncclSuccess);
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    return *id = {}, snprintf(id->internal, 64, "%d-%ld", getpid(), now_ns()), ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *out, int size, ncclUniqueId id, int rank) {
    ncclGroupStart();
    ncclComm *comm = *out = join(id.internal, size, rank, current_device());
    group.push_back([=] {
        await(comm, [&] { return comm->table->joined == size; });
        if (!shares_a_gpu(comm)) return;
        group_result = ncclInvalidUsage;
        last_error = "Multiple Ranks are using the same GPU/Partition.";
    });
    return ncclGroupEnd();
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *out, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *) {
    return ncclCommInitRank(out, size, id, rank);
}

ncclResult_t ncclCommInitAll(ncclComm_t *out, int size, const int *devices) {
    ncclUniqueId id;
    ncclGetUniqueId(&id);
    for (int rank = 0; rank < size; rank++)
        out[rank] = join(id.internal, size, rank, devices[rank]);
    return ncclSuccess;
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t *out, ncclConfig_t *) {
    int mine[2] = {color, key}, size = 0, rank = 0;
    await(parent, [&] { return parent->finished == parent->issued; });
    uint64_t number = ++parent->meetings;
    meet(parent, number, {SPLIT, 2, ncclInt32}, mine, nullptr, 0);
    for (int r = 0; r < parent->size; r++) {
        int *theirs = (int *)parent->table->slots[r][number % 2].data;
        size += theirs[0] == color,
            rank += theirs[0] == color && std::pair(theirs[1], r) < std::pair(key, parent->rank);
    }
    std::string id =
        parent->id + "." + std::to_string(++parent->splits) + "." + std::to_string(color);
    *out = color == NCCL_SPLIT_NOCOLOR ? nullptr : join(id, size, rank, parent->device);
    return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    return await(comm, [&] { return comm->finished == comm->issued; }), ncclSuccess;
}

// As in NCCL, this waits for the host's other ranks.
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    ncclCommFinalize(comm);
    Member *members = comm->table->members;
    members[comm->rank].left = true;
    auto is_gone = [](Member &one) { return one.left || one.pid == getpid() || kill(one.pid, 0); };
    await(comm, [&] { return std::all_of(members, members + comm->size, is_gone); });
    return ncclSuccess;
}

const char *ncclGetLastError(ncclComm_t) { return last_error; }

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    if (comm) comm->table->members[comm->rank].left = comm->aborted = true;
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t *error) { return *error = ncclSuccess; }

ncclResult_t ncclCommCount(const ncclComm_t comm, int *size) {
    return *size = comm->size, ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank) {
    return *rank = comm->rank, ncclSuccess;
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *, ncclDataType_t,
                                      ncclScalarResidence_t, ncclComm_t) {
    return *op = ncclSum, ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t, ncclComm_t) { return ncclSuccess; }

#define BUFFERS const void *in, void *out, size_t n, ncclDataType_t type
#define WHERE ncclComm_t comm, cudaStream_t stream

ncclResult_t ncclAllReduce(BUFFERS, ncclRedOp_t op, WHERE) {
    return collective(comm, {ALL_REDUCE, n, type, 0, op}, in, out, stream);
}

ncclResult_t ncclReduce(BUFFERS, ncclRedOp_t op, int root, WHERE) {
    return collective(comm, {REDUCE, n, type, root, op}, in, out, stream);
}

ncclResult_t ncclReduceScatter(BUFFERS, ncclRedOp_t op, WHERE) {
    return collective(comm, {REDUCE_SCATTER, n, type, 0, op}, in, out, stream);
}

ncclResult_t ncclAllGather(BUFFERS, WHERE) {
    return collective(comm, {ALL_GATHER, n, type}, in, out, stream);
}

ncclResult_t ncclAlltoAll(BUFFERS, WHERE) {
    return collective(comm, {ALL_TO_ALL, n, type}, in, out, stream);
}

ncclResult_t ncclBroadcast(BUFFERS, int root, WHERE) {
    return collective(comm, {BROADCAST, n, type, root}, in, out, stream);
}

ncclResult_t ncclBcast(void *data, size_t n, ncclDataType_t type, int root, WHERE) {
    return ncclBroadcast(data, data, n, type, root, comm, stream);
}

ncclResult_t ncclSend(const void *data, size_t n, ncclDataType_t type, int peer, WHERE) {
    return transfer({comm, true, (char *)data, n * width(type), peer}, stream);
}

ncclResult_t ncclRecv(void *data, size_t n, ncclDataType_t type, int peer, WHERE) {
    return transfer({comm, false, (char *)data, n * width(type), peer}, stream);
}
}
