"""Each GPU's history across runs, by UUID, and what it means for whoever runs the machines."""
