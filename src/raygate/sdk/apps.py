from raygate.sdk.link import Link


class AppCalls:
    _link: Link
