"""The parts of a call between two services: routing, fencing, paging, watches and request ids."""
