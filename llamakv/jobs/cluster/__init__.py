"""Running a job's rows on Ray. Ray is optional: call `connection.require_ray` before importing `engine`."""
