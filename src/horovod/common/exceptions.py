"""The exceptions that scripts catch."""

from roundel.core.errors import *
