"""The delta rule's kernels in Gluon, for Hopper."""
