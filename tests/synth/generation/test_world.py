import numpy as np
import pytest
from helpers import write_png, write_tif
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import KDTree

from vegseg.errors import DataNotFoundError, GridError, LabelError, OptionError
from vegseg.synth import Biome, Layer, World
from vegseg.synth.assets.materials import MATERIALS
from vegseg.synth.generation.ground_cover import compute_cover
from vegseg.synth.generation.placement import generate_instances


def get_positions_by_id(world, bounds=None, name=""):
    """Return the position of each instance whose asset name contains ``name``. Assert that the ids are unique."""
    bounds = bounds or (0, 0, *world.size_m)
    groups = [group for group in generate_instances(world, bounds, 1) if name in group.asset.name]
    assert len(np.unique(ids := np.concatenate([[0], *(group.ids for group in groups)]))) == len(ids)
    return {key: tuple(position) for group in groups for key, position in zip(group.ids, group.positions, strict=True)}


def get_positions(world, name=""):
    return np.array(list(get_positions_by_id(world, name=name).values()))


@settings(max_examples=10)
@given(st.integers(0, 1000), st.integers(40, 900), st.floats(0, 0.95))
def test_layer_satisfies_density_and_minimum_spacing(seed, per_ha, spacing_fraction):
    layer = Layer("beech", per_ha, spacing_m=spacing_fraction * 100 / per_ha**0.5)
    trees = get_positions(World(seed=seed, size_m=400, biomes=[Biome("wood", layers=[layer])]))[:, :2]
    assert len(trees) == pytest.approx(16 * per_ha, rel=0.06)
    assert KDTree(trees).query(trees, 2)[0][:, 1].min() >= layer.spacing_m - 1e-4


def test_layer_applies_weights_gaps_slope_and_elevation_limits(tmp_path):
    world = World(size_m=1200, biomes=[Biome("wood", layers=[Layer({"beech": 3, "spruce": 1}, 100, gaps=0.4)])])
    assert len(get_positions(world)) == pytest.approx(0.6 * 14400, rel=0.06)
    assert len(get_positions(world, "beech")) / len(get_positions(world)) == pytest.approx(0.75, abs=0.04)

    parabola = np.tile((np.arange(200) + 0.5) ** 2 / 400, (100, 1)).astype("float32")  # the gradient is x / 200
    layers = [Layer("beech", 600, slope_deg=(0, 20)), Layer("spruce", 600, elevation_m=(25, 64))]
    world = World(dem=write_tif(tmp_path / "dem.tif", parabola, size=1), biomes=[Biome("hill", layers=layers)])
    assert get_positions(world, "beech")[:, 0].max() == pytest.approx(200 * np.tan(np.radians(20)), abs=1.5)
    assert np.percentile(get_positions(world, "spruce")[:, 0], (0, 100)) == pytest.approx((100, 160), abs=1.5)


@pytest.mark.parametrize("preset", ["forest", "farmland", "town"])
def test_placement_is_independent_of_the_queried_bounds(preset):
    world = World(preset, seed=5, size_m=500)
    expected = {
        key: (x, y, z) for key, (x, y, z) in get_positions_by_id(world).items() if 130 <= x < 290 and 210 <= y < 330
    }
    assert len(expected) > 20 and get_positions_by_id(world, (130, 210, 290, 330)) == expected


def test_town_instances_do_not_overlap_roads_or_houses():
    world = World("town", size_m=600, biomes=["town"])
    houses, trees = get_positions(world, "building_house")[:, :2], get_positions(world, "tree")[:, :2]
    assert len(houses) > 150 and KDTree(houses).query(houses, 2)[0][:, 1].min() > 12
    assert KDTree(houses).query(trees)[0].min() > 4
    assert {MATERIALS[index] for index in compute_cover(world, *trees.T)[1].surface} == {"grass_lawn"}


def test_biome_mask_determines_biome_locations(tmp_path):
    mask = np.zeros((3, 20, 40), "uint8")
    mask[1], mask[:, :10, :20] = 158, np.array([2, 1, 250])[:, None, None]  # a lake in the north-west
    world = World(size_m=200, biomes=["broadleaf", "lake"], biome_mask=write_png(tmp_path / "mask.png", mask))
    x, y, _ = get_positions(world).T
    assert not ((x < 100) & (y > 100)).any() and ((x > 100) & (y > 100)).any() and ((x < 100) & (y < 100)).any()
    mask[0, 15:] = 200
    with pytest.raises(LabelError, match="mask.png: 25% of the pixels match no biome's color.*lake"):
        World(biomes=["broadleaf", "lake"], biome_mask=write_png(tmp_path / "mask.png", mask))


def test_labels_map_asset_and_surface_names_to_classes():
    def get_class_names(*names, **options):
        world = World(size_m=50, **options)
        return [world.classes[world.class_ids[name]].name for name in names]

    assert get_class_names("tree_beech", "tree_spruce") == ["tree"] * 2
    assert get_class_names("hedge", "grass_lawn", "car", preset="town") == ["low_vegetation"] * 2 + ["background"]
    assert get_class_names("tree_alder", "rock", "shrub", labels="species") == ["black_alder", "rocks", "ground"]
    assert len(World("seggen", size_m=50).classes) == 6
    mapping = {"Spruce": "conifer", "pine": "conifer", "tree": "broadleaf"}
    expected = ["conifer", "broadleaf", "background"]
    assert get_class_names("tree_spruce", "tree_maple", "rock", labels=mapping) == expected
    with pytest.raises(OptionError, match="contains oak. The names are: .*tree_beech"):
        get_class_names(labels={"oak": "oak"})


def test_load_from_yaml_matches_the_constructor(tmp_path):
    dem = write_tif(tmp_path / "site/dem.tif", np.zeros((30, 30), "float32"), size=2)
    (tmp_path / "site/world.yaml").write_text(
        "\ufeff# a comment\nPreset: Town\nseed: 3\ndem: dem.tif\nseason: Autumn\nsun-elevation-deg: 4e1\nbiomes:\n"
        "  - meadow\n  - {name: town, share: 2}\n  - name: orchard\n    color: '#00ff00'\n    layers:\n"
        "      - {assets: {Apple: 2, maple: 1}, per_ha: 150, slope_deg: [0, 20]}\nobjects: [[spruce, 5, 6]]\n"
    )
    loaded = World.load(tmp_path / "site/world.yaml")
    orchard = Biome("orchard", layers=[Layer({"apple": 2, "maple": 1}, 150, slope_deg=(0, 20))])
    expected = World(
        "town",
        seed=3,
        dem=dem,
        season="autumn",
        biomes=["meadow", loaded.biomes[1], orchard],
        objects=[("spruce", 5, 6)],
    )
    assert get_positions_by_id(loaded) == get_positions_by_id(expected) and loaded.sun_elevation_deg == 40
    assert (loaded.biomes[1].pattern, loaded.biomes[1].share) == ("streets", 2)
    assert World.load(tmp_path / "site/world.yaml", seed=4).fingerprint() != loaded.fingerprint()


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "key: value"),
        ("seed: [", "not valid YAML"),
        ("sead: 1", "Unknown key"),
        ("seed: -1", "non-negative integer"),
        ("size_m: 1 km", "size_m must be a number"),
        ("size_m: 1e9", "size_m must be a number"),
        ("roads: maybe", "true or false"),
        ("biomes: swamp", "must be a list"),
        ("biomes: [swamp]", "Unknown biome"),
        ("biomes: [{share: 1}]", "no name"),
        ("biomes: [{name: a, layers: [{assets: oak, per_ha: 1}]}]", "Unknown asset"),
        ("biomes: [{name: a, layers: [{assets: beech}]}]", "requires the keys assets and per_ha"),
        ("biomes: [{name: a, layers: [{assets: beech, per_ha: 400, spacing_m: 6}]}]", "from 0 to 5"),
        ("objects: [[beech, 5000, 1]]", "object's x"),
    ],
)
def test_invalid_yaml_error_names_the_file_and_the_cause(tmp_path, text, expected_message):
    (tmp_path / "world.yaml").write_text(text)
    with pytest.raises(OptionError, match=f"(?s)world.yaml.*{expected_message}"):
        World.load(tmp_path / "world.yaml")


def test_world_rejects_invalid_dems(tmp_path):
    with pytest.raises(DataNotFoundError):
        World(dem="none.tif")
    with pytest.raises(GridError, match="not georeferenced"):
        World(dem=write_png(tmp_path / "a.png", np.ones((9, 9), "uint8")))
    with pytest.raises(OptionError, match="spans 90 km"):
        World(dem=write_tif(tmp_path / "a.tif", np.ones((9, 9), "float32"), size=10_000))
    with pytest.raises(GridError, match="only nodata"):
        World(dem=write_tif(tmp_path / "a.tif", np.full((9, 9), np.nan, "float32"), size=10))
