"""Alias of `roundel.data`."""

from roundel.data import *
