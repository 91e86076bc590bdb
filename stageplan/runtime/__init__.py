"""Process groups, parameters and the pipeline of a running job."""
