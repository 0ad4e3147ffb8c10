"""Alias of `roundel.elastic`."""

from roundel.elastic import *
