import re
import shutil
import subprocess
import sys
from pathlib import Path

import geopandas
import nbclient
import nbformat
import pytest
import rasterio
import shapely

EXAMPLES = Path(__file__).parents[1] / "examples"
EXPECTED_OUTPUTS = {
    "quickstart": "map.tif",
    "district_report": "report.html",
    "product_to_map": "map.tif",
    "benchmark_your_model": "runs/report",
    "street_photos": "green_view.csv",
    "synthetic_to_real": "after.tif",
}


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs_without_warnings(path, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("VEGSEG_DATA", str(tmp_path_factory.getbasetemp() / "examples"))  # cache the sample dataset
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    output_text = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", []))
    assert path.stem == "quickstart" or "Warning" not in output_text, output_text  # it uses lightning.Trainer
    assert (tmp_path / EXPECTED_OUTPUTS[path.stem]).exists()


@pytest.mark.slow
@pytest.mark.parametrize("environment", ["script", "notebook"])
def test_readme_example_prints_only_progress_on_real_imagery(real_data, environment):
    (code,) = re.findall(r"```python\n(.*?)```", (EXAMPLES.parent / "README.md").read_text("utf-8"), re.DOTALL)
    code = code.replace("max_time=180", "max_time=10")
    shutil.copytree(real_data / "flair", "my_data")
    shutil.copy(real_data / "flair/val/images/suburb_3.tif", "city.tif")
    with rasterio.open("city.tif") as scene:
        geopandas.GeoDataFrame(geometry=[shapely.box(*scene.bounds)], crs=scene.crs).to_file("districts.gpkg")
    if environment == "script":
        Path("script.py").write_text(code)
        stderr = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, check=True).stderr
    else:
        (cell,) = nbclient.execute(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])).cells
        stderr = "".join(output.text for output in cell.outputs if output.get("name") == "stderr")
    lines = [line for line in stderr.replace("\x1b[A", "").splitlines() if line.strip()]
    assert [line for line in lines if not re.match(r"[\w .]+: +\d+%\||Training fpn_lite on", line)] == []
    assert Path("map.tif").exists()
