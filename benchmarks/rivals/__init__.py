"""carpool against two models that an owner could run alone: python -m benchmarks.rivals [--set NAME] [--runs DIR]

All are scored on one random sample of test windows, on the true readings.

- Chronos-2 is not trained. Its context is the sensor's latest steps, without the days that have no readings at all.
- LightGBM has one model per site, with the forecast step as a feature. It gets carpool's inputs, of which `days` and
  `day_traits` are reduced to the columns that bear on that step, and stops early on the site's validation period.

The confidence intervals are from a paired bootstrap over the windows. They cover the sampling of windows, not the
choice of test period or seed. CPU time is that of batched forecasts on one thread, with the building of inputs and
without loading or training.
"""
