"""Class tables of the public datasets: the mask value, name and vegetation category of each class."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from vegseg._utils.text_formats import normalize_name
from vegseg.errors import OptionError
from vegseg.labels.value_mapping import ColorRule, MaskValues
from vegseg.schema import DEFAULT_CLASSES, Color, LandClass

VEGETATION = DEFAULT_CLASSES
"""A value for ``classes=`` that merges a dataset's native classes into background, tree and low vegetation."""

_CLASS_MERGES = (
    dict(zip(VEGETATION, VEGETATION, strict=True)),
    dict(zip(VEGETATION, ("background", "tree", "background"), strict=True)),
    dict(zip(VEGETATION, ("background", "vegetation", "vegetation"), strict=True)),
)


class ClassTable(NamedTuple):
    """A dataset's native classes. Those that are not in ``tree``, ``low`` or ``mixed`` are background.

    Attributes:
        names: The class name for each mask value or colour, or None for unlabelled pixels.
        tree: The native classes that are trees.
        low: The native classes that are low vegetation.
        mixed: The native classes that span several of background, tree and low vegetation.
        background_values: Mask values that are unlabelled in the native classes, but known to be background.
        unknown_colors: The handling of unlisted colours: ``"threshold"`` each channel at 128, or ``"ignore"`` them.
    """

    names: Mapping[Any, str | None]
    tree: Sequence[str] = ()
    low: Sequence[str] = ()
    mixed: Mapping[str, Sequence[str]] = {}
    background_values: Sequence[int] = ()
    unknown_colors: str | None = None

    def coding(self, classes: Sequence[str] | None) -> dict[str, Any]:
        """Return the loader arguments ``classes`` and ``mask_values`` for ``classes``, or for the native classes."""
        values_by_name = {name: value for value, name in self.names.items() if name}
        class_keys = set(map(normalize_name, classes or values_by_name))
        merge = next((merge for merge in _CLASS_MERGES if set(merge.values()) == class_keys), None)
        if classes is None or merge is None:
            if not class_keys <= values_by_name.keys():
                raise OptionError(
                    f"classes= takes {list(VEGETATION)}, ['background', 'tree'], ['background', 'vegetation'], or some "
                    f"of the dataset's native classes, not {classes}. For other groups pass mask_values= as well."
                )
            selected_names = list(values_by_name) if classes is None else [normalize_name(name) for name in classes]
            mapping = {value: name if name in selected_names else None for value, name in self.names.items()}
            class_definitions = [
                LandClass(name, values_by_name[name]) if isinstance(values_by_name[name], tuple) else name
                for name in selected_names
            ]
            return {"classes": class_definitions, "mask_values": self._create_mask_values(mapping)}
        mapping = {value: name and self._merge_class(name, merge) for value, name in self.names.items()}
        mapping |= dict.fromkeys(self.background_values, "background")
        if set(mapping.values()) <= {"background", None}:
            raise OptionError(
                "These labels do not distinguish trees from low vegetation. Pass classes=['background', 'vegetation']."
            )
        return {"classes": classes, "mask_values": self._create_mask_values(mapping)}

    def _merge_class(self, name: str, merge: Mapping[str, str]) -> str | None:
        """Return the merged class that fully contains the native class ``name``, or None if there is none."""
        categories = self.mixed.get(name, [VEGETATION[(name in self.tree) + 2 * (name in self.low)]])
        return merge[categories[0]] if len({merge[category] for category in categories}) == 1 else None

    def _create_mask_values(self, mapping: MaskValues) -> MaskValues | ColorRule:
        def classify_color(color: Color) -> Any:
            thresholded = tuple(255 * (channel >= 128) for channel in color)
            return mapping.get(thresholded if self.unknown_colors == "threshold" else color)

        return classify_color if self.unknown_colors else mapping


def _enumerate_names(names: str, first_id: int = 0) -> dict[int, str | None]:
    """Return the whitespace-separated ``names`` by id. A dash marks an unlabelled id."""
    return {value: None if name == "-" else name for value, name in enumerate(names.split(), first_id)}


_TREE_OR_LOW, _BACKGROUND_OR_LOW = VEGETATION[1:], VEGETATION[::2]

CORINE = ClassTable(
    _enumerate_names(
        "continuous_urban discontinuous_urban industrial_commercial road_rail mine_dump_construction "
        "artificial_vegetated arable_land permanent_crops heterogeneous_agricultural forest shrub_herbaceous "
        "inland_waters"
    ),
    tree=("forest", "permanent_crops"),
    low=("arable_land", "shrub_herbaceous", "artificial_vegetated"),
    mixed={"heterogeneous_agricultural": VEGETATION},
)
ISPRS = ClassTable(
    {
        (255, 255, 255): "impervious",
        (0, 0, 255): "building",
        (0, 255, 255): "low_vegetation",
        (0, 255, 0): "tree",
        (255, 255, 0): "car",
        (255, 0, 0): "clutter",
    },
    tree=("tree",),
    low=("low_vegetation",),
    unknown_colors="threshold",
)
LOVEDA = ClassTable(
    _enumerate_names("- background building road water barren forest agriculture"), ("forest",), ("agriculture",)
)
LANDCOVER_AI = ClassTable(
    _enumerate_names("background building woodland water road"), ("woodland",), mixed={"background": _BACKGROUND_OR_LOW}
)
DEEPGLOBE = ClassTable(
    {
        (0, 255, 255): "urban",
        (255, 255, 0): "agriculture",
        (255, 0, 255): "rangeland",
        (0, 255, 0): "forest",
        (0, 0, 255): "water",
        (255, 255, 255): "barren",
    },
    tree=("forest",),
    low=("agriculture", "rangeland"),
    unknown_colors="threshold",
)
OPENEARTHMAP = ClassTable(
    _enumerate_names("- bareland rangeland developed_space road tree water agriculture building"),
    tree=("tree",),
    low=("rangeland", "agriculture"),
)
ZURICH_SUMMER = ClassTable(
    {
        (0, 0, 0): "road",
        (100, 100, 100): "building",
        (0, 125, 0): "tree",
        (0, 255, 0): "grass",
        (150, 80, 0): "bare_soil",
        (0, 0, 150): "water",
        (255, 255, 0): "railway",
        (150, 150, 255): "pool",
        (255, 255, 255): None,
    },
    tree=("tree",),
    low=("grass",),
)
FLAIR = ClassTable(
    _enumerate_names(
        "- building pervious impervious bare_soil water coniferous deciduous brushwood vineyard herbaceous "
        "agricultural ploughed pool snow clear_cut mixed ligneous greenhouse other"
    ),
    tree=("coniferous", "deciduous", "mixed"),
    low=("brushwood", "vineyard", "herbaceous", "agricultural"),
    mixed={"clear_cut": VEGETATION, "ligneous": _TREE_OR_LOW, "other": VEGETATION},
)
UGSET = ClassTable({0: "background", 1: "green_space", 255: "green_space"}, mixed={"green_space": _TREE_OR_LOW})
CITYSCAPES = ClassTable(
    _enumerate_names(
        "- - - - - - - road sidewalk - - building wall fence - - - pole - traffic_light traffic_sign vegetation "
        "terrain sky person rider car truck bus - - train motorcycle bicycle"
    ),
    tree=("vegetation",),
    low=("terrain",),
    background_values=(9, 10, 14, 15, 16, 18, 29, 30),
)
ADE20K = ClassTable(
    _enumerate_names(
        "- wall building sky floor tree ceiling road bed windowpane grass cabinet sidewalk person earth door table "
        "mountain plant curtain chair car water painting sofa shelf house sea mirror rug field armchair seat fence "
        "desk rock wardrobe lamp bathtub railing cushion base box column signboard chest_of_drawers counter sand "
        "sink skyscraper fireplace refrigerator grandstand path stairs runway case pool_table pillow screen_door "
        "stairway river bridge bookcase blind coffee_table toilet flower book hill bench countertop stove palm "
        "kitchen_island computer swivel_chair boat bar arcade_machine hovel bus towel light truck tower chandelier "
        "awning streetlight booth television_receiver airplane dirt_track apparel pole land bannister escalator "
        "ottoman bottle buffet poster stage van ship fountain conveyer_belt canopy washer plaything swimming_pool "
        "stool barrel basket waterfall tent bag minibike cradle oven ball food step tank trade_name microwave pot "
        "animal bicycle lake dishwasher screen blanket sculpture hood sconce vase traffic_light tray ashcan fan pier "
        "crt_screen plate monitor bulletin_board shower radiator glass clock flag"
    ),
    tree=("tree", "palm"),
    low=("grass", "plant", "field", "flower"),
    mixed={"mountain": VEGETATION, "hill": VEGETATION},
)
CAMVID_11 = ClassTable(
    _enumerate_names("sky building pole road pavement tree sign fence car pedestrian cyclist -"), ("tree",)
)
CAMVID_31 = ClassTable(
    {
        (64, 128, 64): "animal",
        (192, 0, 128): "archway",
        (0, 128, 192): "bicyclist",
        (0, 128, 64): "bridge",
        (128, 0, 0): "building",
        (64, 0, 128): "car",
        (64, 0, 192): "cart_luggage_pram",
        (192, 128, 64): "child",
        (192, 192, 128): "column_pole",
        (64, 64, 128): "fence",
        (128, 0, 192): "lane_marking_drivable",
        (192, 0, 64): "lane_marking_other",
        (128, 128, 64): "misc_text",
        (192, 0, 192): "motorcycle_scooter",
        (128, 64, 64): "other_moving",
        (64, 192, 128): "parking_block",
        (64, 64, 0): "pedestrian",
        (128, 64, 128): "road",
        (128, 128, 192): "road_shoulder",
        (0, 0, 192): "sidewalk",
        (192, 128, 128): "sign_symbol",
        (128, 128, 128): "sky",
        (64, 128, 192): "suv_pickup_truck",
        (0, 0, 64): "traffic_cone",
        (0, 64, 64): "traffic_light",
        (192, 64, 128): "train",
        (128, 128, 0): "tree",
        (192, 128, 192): "truck_bus",
        (64, 0, 64): "tunnel",
        (192, 192, 0): "vegetation_misc",
        (64, 192, 0): "wall",
    },
    tree=("tree",),
    low=("vegetation_misc",),
    unknown_colors="ignore",
)
