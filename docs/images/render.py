"""Make the pictures in this folder."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import vegseg
from vegseg import plot, synth
from vegseg.raster import open_source


def view(world: synth.World, x: float, y: float, height_m: float, **options: float) -> synth.View:
    """A frame from a height above the ground."""
    return synth.render(world, synth.Camera((x, y, float(world.terrain.height(x, y)) + height_m), **options))


def save(name: str, rows: list[list[np.ndarray]], width: int = 1500) -> None:
    """Pictures side by side."""
    sheet = Image.fromarray(np.vstack([np.hstack(row) for row in rows]))
    sheet.thumbnail((width, width), Image.Resampling.LANCZOS)
    sheet.save(Path(__file__).with_name(f"{name}.jpg"), quality=82)


def photo(frame: synth.View) -> np.ndarray:
    """Its red, green and blue."""
    return frame.image[:3].transpose(1, 2, 0)


if __name__ == "__main__":
    forest, town = synth.World("forest", seed=3), synth.World("town", seed=4)
    autumn, farmland = synth.World("forest", seed=0, season="autumn"), synth.World("farmland", seed=1)
    slanted = {"tilt_deg": 50, "heading_deg": 70}
    above = [view(forest, 800, 800, 100, **slanted), view(town, 250, 250, 75, **slanted)]
    below = [view(autumn, 800, 800, 90), view(farmland, 800, 800, 110, **slanted)]
    save("worlds", [list(map(photo, above)), list(map(photo, below))], 1800)

    frame = view(world := synth.World("seggen", seed=2), 600, 640, 60)
    depth = np.repeat((255 * frame.depth(80) / frame.depth(80).max()).astype(np.uint8)[..., None], 3, axis=2)
    labels = plot.colorize(frame.labels, [entry.color for entry in world.classes])
    save("frame", [[photo(frame), depth], [labels, frame.image[[3, 0, 1]].transpose(1, 2, 0)]])

    with tempfile.TemporaryDirectory() as folder:
        made = synth.survey(town, folder, bounds_m=(0, 100, 380, 400))
        image, ids = (open_source(path) for path in (made.image, made.labels))
        colors = [entry.color for entry in town.classes]
        pictures = [image.read(image.grid.window, range(3)).transpose(1, 2, 0)]
        save("survey", [[*pictures, plot.colorize(ids.read(ids.grid.window, [0])[0], colors)]])

        unseen = synth.World("town", seed=1000, size_m=400)
        made = synth.survey(unseen, folder, bounds_m=(40, 100, 360, 300), overwrite=True)
        values = (image := open_source(made.image)).read(image.grid.window, range(4))
        mapped = plot.colorize(vegseg.load_model("starter").predict_array(values), colors)
        save("starter", [[values[:3].transpose(1, 2, 0), mapped]])
