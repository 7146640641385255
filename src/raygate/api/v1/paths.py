"""The path parameter for a route that ends in a file's name."""

from starlette.convertors import PathConvertor, register_url_convertor


class _WholePath(PathConvertor):
    """A path parameter that matches the rest of the path, even line breaks, which Starlette's own does not."""

    regex = "(?s:.*)"


register_url_convertor("whole_path", _WholePath())

FILE_NAME = "{name:whole_path}"
