"""Disables receipts when it is on PYTHONPATH, as the baseline of `benchmarks.receipts_cost`."""

import sys
from importlib.machinery import PathFinder


async def _iter_no_reports(self):
    """Yield no reports. The engine then collects no step statistics either."""
    for tick in ():
        yield tick


_CHANGES = {
    "kvferry.worker.telemetry_collector": lambda module: setattr(
        module.TelemetryCollector, "iter_reports", _iter_no_reports
    ),
    "kvferry.gateway.observability.observer": lambda module: setattr(
        module.GatewayObserver, "record_response", lambda *_: None
    ),
}


class _AfterImport:
    def find_spec(self, name, path, target=None):
        if name not in _CHANGES:
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (load(module), _CHANGES[name](module))
        return spec


sys.meta_path.insert(0, _AfterImport())
