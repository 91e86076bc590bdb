"""One mesh and no pipeline, behind the interface of Meta's AutoParallel."""
