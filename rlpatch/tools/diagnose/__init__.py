"""Why a run is slow. `readers` make one table of steps from a record or a log, and `detectors` judge it."""
