"""Horovod's name for `roundel.keras`."""

from roundel.keras import *
