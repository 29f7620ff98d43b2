"""Recognition of the file formats that are not read, so that the error names the format and its conversion."""

import re

from carpool_core.errors import CarpoolError

_TO_TABLE = "as CSV with a column of timestamps and a column per sensor"
_TO_CSV = "Convert it to CSV, as with `ogr2ogr -f CSV -t_srs EPSG:4326 -lco GEOMETRY=AS_XY out.csv FILE{}`"
_EXTRACT = "Extract it, and name the files or their directory"
_XML_START = rb"(?is)(\xef\xbb\xbf)?\s*(?=<)"
_NUMPY = "a NumPy array or archive", f"Load it with numpy.load, and save one measure {_TO_TABLE}"
_SHAPEFILE = "a shapefile", _TO_CSV.format("")

# A pattern for the first bytes: the format, and the remedy. The first match applies.
_FORMATS_BY_SIGNATURE = {
    rb"\x89HDF|CDF[\x01\x02\x05]": (
        "an HDF5 or NetCDF file",
        f"Load it, as with pandas.read_hdf, and save it {_TO_TABLE}",
    ),
    rb"\x93NUMPY": _NUMPY,
    rb"MATLAB \d": ("a MATLAB file", f"Export it {_TO_TABLE}"),
    rb"\x80[\x02-\x05]": ("a Python pickle", f"Ask its author to save it {_TO_TABLE}"),
    rb"ARROW1": ("an Arrow (Feather) file", "Load it with pandas.read_feather, and save it as Parquet"),
    rb"SQLite format 3": ("an SQLite database or a GeoPackage", "Export its table as CSV"),
    rb"\0\0\x27\x0a": _SHAPEFILE,
    rb"%PDF": ("a PDF document", "Ask its publisher for the table as CSV or Excel"),
    rb"(?s).{257}ustar(\0|  \0)": ("a tar archive", _EXTRACT),
    rb"7z\xbc\xaf|Rar!\x1a": ("a 7z or RAR archive", _EXTRACT),
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": ("compressed with bzip2, xz or Zstandard", _EXTRACT),
    _XML_START + rb".*<gpx\b": ("a GPX file", _TO_CSV.format(" track_points")),
    _XML_START + rb".*<kml\b": ("a KML file", _TO_CSV.format("")),
    _XML_START + rb".*<(html|table)\b": ("an HTML page", "Download the data file itself, or save the table as CSV"),
    _XML_START + rb"(<\?xml|.*(</\w|/>))": (
        "an XML file",
        "Convert it to CSV with a row per reading, as with pandas.read_xml",
    ),
}
_FORMATS_BY_MEMBER = {
    r".*\.npy": _NUMPY,
    r".*\.shp": _SHAPEFILE,
    r".*\.gpx": ("a GPX file", _TO_CSV.format(" track_points")),
    r"content\.xml|xl/workbook\.bin": ("an OpenDocument or binary workbook", "Save it as .xlsx or CSV"),
    r".*\.(xml|kml)": ("an XML file", "Convert it to CSV with a row per reading"),
    r".*\.(zip|tar|7z)": ("another archive", _EXTRACT),
}


class NoTableError(CarpoolError):
    """The file is empty or in a format that is not read. In a directory or an archive, such a file is skipped."""


def reject_unsupported_content(name: str, data: bytes) -> None:
    """Raise NoTableError if `data` starts with the signature of a format that is not read."""
    for pattern, (description, remedy) in _FORMATS_BY_SIGNATURE.items():
        if re.match(pattern, data[:2048]):
            raise NoTableError(f"{name} is {description}, which carpool does not read", remedy)


def reject_unsupported_members(name: str, member_names: list[str]) -> None:
    """Raise NoTableError if the `member_names` of a zip archive or a directory show a format that is not read."""
    for pattern, (description, remedy) in _FORMATS_BY_MEMBER.items():
        if any(re.fullmatch(pattern, member.lower()) for member in member_names):
            raise NoTableError(f"{name} holds {description}, which carpool does not read", remedy)
