"""The Python interfaces to the engine: `llamakv.Engine` and `llamakv.batch`."""
