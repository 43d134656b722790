"""The exceptions that calls to a cluster raise."""


class TailraceError(Exception):
    """A call failed, for example because the cluster is unreachable or did not respond."""


class InvalidRequestError(TailraceError):
    """The job, the request or the Airflow connection is invalid. The error is not retryable."""


class RunIdTaken(InvalidRequestError):
    """The run id was used with another job or other parameters."""


class UnsupportedCluster(InvalidRequestError):
    """The cluster does not implement the gRPC service that this provider calls."""


class UnknownRun(TailraceError):
    """The cluster has no record of the run id."""
