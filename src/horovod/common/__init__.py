"""The framework-free parts of Horovod's interface."""
