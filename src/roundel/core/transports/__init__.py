"""The engines that move bytes between hosts and between devices."""
