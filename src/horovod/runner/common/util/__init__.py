"""Helpers of Horovod's launcher that other code imports."""
