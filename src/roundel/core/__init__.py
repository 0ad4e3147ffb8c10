"""What every binding shares: the world, process sets, settings and operations on buffers."""
