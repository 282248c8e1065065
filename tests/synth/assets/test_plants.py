import numpy as np
import pytest

from vegseg.synth import Biome, Camera, World, render


def render_beech(season, size_px=200):
    biomes = [Biome("plain", "ground_soil")]
    world = World(size_m=60, relief_m=0, biomes=biomes, objects=[("beech", 30, 30)], season=season)
    return render(world, Camera((30, 30, 40), size=(size_px, size_px), fov_deg=30))


def test_tree_crown_has_gaps_self_shadowing_and_leaf_reflectance():
    view = render_beech("summer")
    crown_mask = view.labels == 1
    distances = np.hypot(*(np.indices(crown_mask.shape) - 100))
    assert 0.8 < crown_mask[distances < 0.8 * np.percentile(distances[crown_mask], 95)].mean() < 0.995
    irradiance = (view.radiance / view.reflectance)[1, crown_mask]
    assert (irradiance < 0.35).mean() > 0.15 and (irradiance > 0.7).mean() > 0.15
    red, green, blue, nir = view.reflectance[:, crown_mask].mean(axis=1)
    assert green > red > blue and (nir - red) / (nir + red) > 0.7
    autumn_view = render_beech("autumn")
    assert np.subtract(*autumn_view.reflectance[:2, autumn_view.labels == 1].mean(axis=1)) > red - green + 0.02
    assert (render_beech("winter").labels == 1).mean() < 0.85 * crown_mask.mean()
    # The crown cover is independent of the level of detail.
    assert (render_beech("summer", size_px=50).labels == 1).mean() == pytest.approx(crown_mask.mean(), rel=0.15)
