"""Write ten days of synthetic speed data for three data owners to the current directory.

city-cabs.csv       GPS points of ninety cabs, in km/h
county-roads.csv    four detectors, every 15 minutes, in mph
tunnel-company.csv  three detectors, every 5 minutes, in km/h
"""

import h3
import numpy as np
import pandas as pd

TIMES = pd.date_range("2026-03-02", periods=10 * 288, freq="5min")
rng = np.random.default_rng(0)


def generate_speeds(road_count: int) -> np.ndarray:
    """Return [time, road] speeds in km/h: two rush hours on weekdays, plus random congestion."""
    hour = (TIMES.hour + TIMES.minute / 60).to_numpy()
    rush_hour = (np.exp(-((hour - 8) ** 2) / 2) + np.exp(-((hour - 17.5) ** 2) / 3)) * (TIMES.day_of_week < 5)
    congestion = pd.DataFrame(rng.normal(0, 0.5, (len(TIMES), road_count))).ewm(span=24).mean()
    speed_factor = 1 - 0.45 * rush_hour[:, None] + congestion.to_numpy() + rng.normal(0, 0.03, congestion.shape)
    return rng.uniform(45, 80, road_count) * np.clip(speed_factor, 0.1, 1.3)


def write_detector_csv(name: str, sensor_count: int, interval: str, unit: str, kmh_per_unit: float) -> None:
    """Write `name`.csv with one row per sensor and `interval`, with speeds in `unit`."""
    wide = pd.DataFrame(generate_speeds(sensor_count) / kmh_per_unit, TIMES.rename("time")).resample(interval).mean()
    rows = wide.rename_axis(columns="road").stack().rename(f"speed ({unit})").round(1).reset_index()
    road = rows.pop("road")
    positions = rng.normal((52.2, 0.12), 0.02, (sensor_count, 2)).round(5)
    rows[["latitude", "longitude"]] = positions[road]
    rows.assign(sensor=road.map(f"{name[0].upper()}{{}}".format)).to_csv(f"{name}.csv", index=False)


def write_cab_csv(cab_count: int) -> None:
    """Write city-cabs.csv with one GPS point per cab every 15 minutes, spread over three H3 cells.

    Each cell lies in another area of resolution 7, and the private copy needs about 19 cabs in an area.
    """
    areas = sorted(h3.grid_disk(h3.latlng_to_cell(52.2, 0.12, 7), 1))[:3]
    cells = [h3.cell_to_center_child(area, 8) for area in areas]
    step_indices, cab_indices = np.indices((len(TIMES) // 3, cab_count)).reshape(2, -1)
    time_indices = 3 * step_indices + rng.integers(3, size=len(step_indices))
    cell_indices = rng.integers(len(cells), size=len(time_indices))
    positions = np.array([h3.cell_to_latlng(cell) for cell in cells])[cell_indices]
    positions += rng.uniform(-0.002, 0.002, positions.shape)
    pd.DataFrame(
        {
            "vehicle": [f"cab-{index + 1}" for index in cab_indices],
            "time": TIMES[time_indices] + pd.to_timedelta(rng.integers(300, size=len(time_indices)), "s"),
            "latitude": positions[:, 0].round(6),
            "longitude": positions[:, 1].round(6),
            "speed (km/h)": (
                generate_speeds(len(cells))[time_indices, cell_indices] * rng.uniform(0.8, 1.2, len(time_indices))
            ).round(1),
        }
    ).to_csv("city-cabs.csv", index=False)


if __name__ == "__main__":
    write_cab_csv(90)
    write_detector_csv("county-roads", 4, "15min", "mph", 1.609344)
    write_detector_csv("tunnel-company", 3, "5min", "km/h", 1)
