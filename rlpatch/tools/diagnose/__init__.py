"""Tell why a run is slow or died. `readers` make a table of steps from a record or a log, and `detectors` judge it."""
