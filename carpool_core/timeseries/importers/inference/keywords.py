"""Keywords in column names, in English and the major European languages."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from itertools import filterfalse

from carpool_core.timeseries.table import Measure


def _split_keywords(text: str) -> frozenset[str]:
    return frozenset(text.split())


FLOW = _split_keywords("""flow flows volume volumes vol count counts vehicles veh vph debit anzahl kfz menge
    verkehrsstarke intensidad intensiteit intensita flusso flujo aantal""")
SPEED = _split_keywords("""speed speeds velocity spd mph kmh kph vitesse geschwindigkeit velocidad velocita
    velocidade snelheid vmed""")
VALUE = _split_keywords("value values reading readings measurement traffic wert valeur valor valore waarde")
QUANTITY = FLOW | SPEED | VALUE
# Columns that accompany readings but are not readings.
METADATA = _split_keywords("""occupancy occ occupation ocupacion belegung percent pct observed points samples quality
    status flag valid error type length headway density temperature temp rain snow precipitation holiday
    weekday weekend week dow direction heading lanes limit index unnamed row remarks remark notes note
    comment comments unit units""")
TOTAL = _split_keywords("total totals sum subtotal summe gesamt totaal totale average mean")
BOTH = _split_keywords("both all combined beide querschnitt")

SENSOR = _split_keywords("""sensor detector station site location counter loop link segment camera device cell vds
    tmc point arc capteur compteur detektor zahlstelle messstelle standort estacion stazione meetpunt locatie""")
ID = _split_keywords("id identifier identifiant code no nr num number ref key")
NAME = _split_keywords("name label libelle nom naam road street route place")
VEHICLE = _split_keywords("vehicle cab taxi car bus truck driver device unit plate fahrzeug vehicule")
LATITUDE = _split_keywords("lat latitude breite breitengrad latitud latitudine breedtegraad")
LONGITUDE = _split_keywords("lon lng long longitude lange langengrad longitud longitudine lengtegraad")
COORDINATE = LATITUDE | LONGITUDE
GEOMETRY = _split_keywords("geometry geom wkt geojson shape coordinates")
PROJECTED = _split_keywords("easting northing utm rechtswert hochwert")

YEAR = _split_keywords("year yr jahr annee ano anno jaar")
MONTH = _split_keywords("month monat mois mes mese maand")
DAY = _split_keywords("day tag jour dia giorno dag")
HOUR = _split_keywords("hour hr hh stunde heure hora hor ora uur hrs hours")
MINUTE = _split_keywords("minute min minuto minuut")
TIME_OF_DAY = _split_keywords("time uhrzeit zeit tijd hhmm") | HOUR
TIME = _split_keywords("timestamp datetime date ts epoch unix datum zeitstempel zeitpunkt horodatage fecha data")
TIME |= TIME_OF_DAY | DAY
START = _split_keywords("start starting starts begin beginning from debut von beginn van inicio desde inizio")
END = _split_keywords("end ending ends ended to until till stop fin bis ende eind einde tot fine fim hasta")
# Marks a time other than the start of the reading.
SECONDARY_TIME = _split_keywords("updated modified created received exported export generated printed published loaded")
SECONDARY_TIME |= END
TIME_QUALIFIER = _split_keywords("local of the utc gmt interval period count") | START | END
# A number that gives the time of day, such as "seconds since midnight".
TIME_OFFSET = _split_keywords("interval period slot second seconds sec secs minute minutes since after midnight")
TIME_SLOT = _split_keywords("h he t v interval period slot") | TIME_OF_DAY
UTC = _split_keywords("utc gmt")
UNIT = _split_keywords("veh vehicles kfz km h hr mph kmh kph m s min percent deg degrees hh mm ss per")
# Names of text files that are not tables.
DOCUMENT = _split_keywords("read me readme licence license notes")

_TIME_COMPOUND_PATTERN = re.compile(r"\b(start|end|eind)(time|timestamp|date|datetime|zeit|tijd)\b")
_COMPOUND_PATTERN = re.compile(rf"\b({'|'.join(sorted(SENSOR | VEHICLE))})(id|no|nr|name|code|number)\b")
_UNIT_PATTERNS = {
    "mph": re.compile(r"\b(mph|mi h|miles? (per )?hour)\b"),
    "km/h": re.compile(r"\b(kmh|kph|kmph|km (per )?(h|hr|hour))\b"),
    "m/s": re.compile(r"\b(mps|m s)\b"),
    "vehicles/h": re.compile(r"\b(vph|(veh|vehicles|kfz|fz) (per )?(h|hr|hour))\b"),
}


@lru_cache(maxsize=4096)
def split_words(text: str) -> tuple[str, ...]:
    """Split into lowercase tokens without accents: "Débit_horaire" and "debitHoraire" give the same two."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", text[:300]).replace("%", " percent ")
    normalized = "".join(filterfalse(unicodedata.combining, unicodedata.normalize("NFKD", spaced.casefold())))
    normalized = _TIME_COMPOUND_PATTERN.sub(r"\1 \2", normalized)
    return tuple(re.findall(r"[^\W\d_]+|\d+", _COMPOUND_PATTERN.sub(r"\1 \2", normalized)))


def has_keyword(text: str, keywords: frozenset[str]) -> bool:
    """Return whether any word of `text` is in `keywords`."""
    return not keywords.isdisjoint(split_words(text))


def has_only_keywords(text: str, keywords: frozenset[str]) -> bool:
    """Return whether `text` has at least one word and all are in `keywords`."""
    return bool(split_words(text)) and keywords.issuperset(split_words(text))


def is_total(text: str) -> bool:
    """Return whether `text` labels an aggregate, such as "Grand total" or "Average"."""
    return has_keyword(text, TOTAL) and has_only_keywords(text, TOTAL | {"grand", "daily", "all"})


def is_same_name(first: str, second: str) -> bool:
    """Return whether two names are equal, ignoring case, accents and punctuation."""
    return bool(split_words(first)) and "".join(split_words(first)) == "".join(split_words(second))


def detect_measure(text: str) -> Measure | None:
    """Return the measure named in `text`, if any. Speed takes precedence, as in "free flow speed"."""
    return "speed" if has_keyword(text, SPEED) else "flow" if has_keyword(text, FLOW) else None


def detect_unit(text: str) -> str | None:
    """Return "mph", "km/h", "m/s" or "vehicles/h" if `text` names that unit, else None."""
    joined = " ".join(split_words(text.lower()))
    return next((unit for unit, pattern in _UNIT_PATTERNS.items() if pattern.search(joined)), None)


def detect_units(texts: Iterable[str]) -> set[str]:
    """Return the units that `detect_unit` finds in `texts`."""
    return {unit for unit in map(detect_unit, texts) if unit}
