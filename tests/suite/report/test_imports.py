from support import run_python


def test_report_imports_no_measurement_code():
    modules = run_python("""
        import importlib, pkgutil, sys
        from lossbench import report

        for module in pkgutil.walk_packages(report.__path__, "lossbench.report."):
            importlib.import_module(module.name)
        print(*sys.modules)
    """).split()
    packages = {name.split(".")[1] for name in modules if name.startswith("lossbench.")}
    assert packages == {"report", "results", "spec", "errors"}
    assert not {"torch", "paddle", "numba", "pytest", "sigmoid_losses"} & set(modules)
