"""Each scope's flags, with the option that each sets. `make docs` writes this file from the fields of JobSpec."""

from raygate.domain.jobs.options import Flag

RUN: list[tuple[str, Flag]] = [
    (
        "arguments",
        Flag(
            "--args",
            "JSON|FILE",
            "The job's arguments: a JSON object, a file that holds one, or - for stdin.",
            takes="json",
        ),
    ),
    (
        "array",
        Flag("--array", "INDICES", "Run it once for each index: 0-99, 1,5,9 or 0-99:10. 0-99%8 runs 8 at a time."),
    ),
    (
        "each",
        Flag("--each", "FILE", "Run it once for each row of a CSV or JSON Lines file; - for stdin.", takes="rows"),
    ),
    ("after", Flag("--after", "ID", "Wait until this job has succeeded. Repeatable.", takes="list")),
    ("after_any", Flag("--after-any", "ID", "Wait until this job has ended, well or badly. Repeatable.", takes="list")),
    (
        "after_failure",
        Flag("--after-failure", "ID", "Run only if this job fails or is stopped. Repeatable.", takes="list"),
    ),
    ("id", Flag("--id", "ID", "The job's id, unique in the project. Made up by default.")),
    ("metadata", Flag("--metadata", "KEY=VALUE", "A note to keep. Repeatable.", takes="pairs")),
    (
        "queue",
        Flag(
            "--queue",
            "NAME",
            "By default the project's first.",
            app_help="The queue that is charged. By default the project's first.",
        ),
    ),
    (
        "priority",
        Flag(
            "--priority",
            "N|CLASS",
            "Higher goes first. By default 0.",
            app_help="The cluster's priority in its queue. Without one, it waits at 0 and then outranks jobs.",
        ),
    ),
    (
        "stop_if_unwatched",
        Flag("--stop-if-unwatched", "DURATION", "Stop it once no client of yours has followed it for this long."),
    ),
    (
        "notify",
        Flag(
            "--notify",
            "NAME[:TYPES]",
            "A channel to tell when it ends, or only on some of started,succeeded,failed,stopped. Repeatable.",
            takes="list",
        ),
    ),
]
DEFAULT: list[tuple[str, Flag]] = [
    ("profile", Flag("--profile", "NAME", "How the cluster is built. By default the project's first.")),
    ("retries", Flag("--retries", "N", "How often to try again after a failure.", takes="count")),
    ("timeout", Flag("--timeout", "DURATION", "How long each attempt may run, such as 90s or 1h30m.")),
    (
        "workers",
        Flag(
            "--workers",
            "N",
            "Run on a dedicated cluster with N workers.",
            takes="count",
            app_help="The number of the cluster's workers.",
        ),
    ),
    ("min_workers", Flag("--min-workers", "N", "Autoscale a dedicated cluster, down to N workers.", takes="count")),
    ("max_workers", Flag("--max-workers", "N", "Autoscale a dedicated cluster, up to N workers.", takes="count")),
    ("python", Flag("--python", "VERSION", "The version of Python, such as 3.12.")),
    ("image", Flag("--image", "IMAGE", "A container image from the project's registries; '' for the profile's.")),
]
WORK: list[tuple[str, Flag]] = [
    (
        "cpus",
        Flag(
            "--cpus",
            "N",
            "CPUs to book from the queue's quota, such as 4 or 500m. By default 1.",
            app_help="CPUs for all of the project's apps. By default as many as they need.",
        ),
    ),
    (
        "memory",
        Flag(
            "--memory",
            "SIZE",
            "Memory to book, such as 8Gi.",
            app_help="Memory for all of the project's apps, such as 8Gi.",
        ),
    ),
    (
        "gpus",
        Flag(
            "--gpus",
            "N",
            "GPUs to book.",
            app_help="GPUs for all of the project's apps. By default as many as they need.",
        ),
    ),
    (
        "retry_on",
        Flag(
            "--retry-on",
            None,
            "The cause that --retries covers. By default both.",
            takes="list",
            choices=("exit", "cluster_lost"),
        ),
    ),
    ("start_timeout", Flag("--start-timeout", "DURATION", "How long an admitted attempt may take to start running.")),
    (
        "keep_on_failure",
        Flag("--keep-on-failure", "DURATION", "If it fails, keep its cluster this long for `exec`, still charged."),
    ),
    (
        "stop_signal",
        Flag("--stop-signal", "SIGNAL", "What tells it to end: SIGTERM by default, or SIGINT, as Ray Tune needs."),
    ),
    (
        "stop_grace",
        Flag("--stop-grace", "DURATION", "The time between that signal and SIGKILL. By default the profile's."),
    ),
    ("driver", Flag("--driver-cpus", "N", "CPUs that Ray reserves for the command itself.", key="cpus")),
    ("driver", Flag("--driver-memory", "SIZE", "Memory that Ray reserves for the command itself.", key="memory")),
    ("driver", Flag("--driver-gpus", "N", "GPUs that Ray reserves for the command itself.", key="gpus")),
]
CODE: list[tuple[str, Flag]] = [
    ("secrets", Flag("--secret", "NAME", "A secret to set as a variable. Repeatable.", takes="list")),
]
HOSTING: list[tuple[str, Flag]] = [
    (
        "cpus",
        Flag(
            "--cpus",
            "N",
            "CPUs to book from the queue's quota, such as 4 or 500m. By default 1.",
            app_help="CPUs for all of the project's apps. By default as many as they need.",
        ),
    ),
    (
        "memory",
        Flag(
            "--memory",
            "SIZE",
            "Memory to book, such as 8Gi.",
            app_help="Memory for all of the project's apps, such as 8Gi.",
        ),
    ),
    (
        "gpus",
        Flag(
            "--gpus",
            "N",
            "GPUs to book.",
            app_help="GPUs for all of the project's apps. By default as many as they need.",
        ),
    ),
    (
        "queue",
        Flag(
            "--queue",
            "NAME",
            "By default the project's first.",
            app_help="The queue that is charged. By default the project's first.",
        ),
    ),
    ("profile", Flag("--profile", "NAME", "How the cluster is built. By default the project's first.")),
    (
        "priority",
        Flag(
            "--priority",
            "N|CLASS",
            "Higher goes first. By default 0.",
            app_help="The cluster's priority in its queue. Without one, it waits at 0 and then outranks jobs.",
        ),
    ),
    (
        "workers",
        Flag(
            "--workers",
            "N",
            "Run on a dedicated cluster with N workers.",
            takes="count",
            app_help="The number of the cluster's workers.",
        ),
    ),
    ("min_workers", Flag("--min-workers", "N", "Autoscale a dedicated cluster, down to N workers.", takes="count")),
    ("max_workers", Flag("--max-workers", "N", "Autoscale a dedicated cluster, up to N workers.", takes="count")),
    ("python", Flag("--python", "VERSION", "The version of Python, such as 3.12.")),
    ("image", Flag("--image", "IMAGE", "A container image from the project's registries; '' for the profile's.")),
]
