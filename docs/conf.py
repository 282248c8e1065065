"""Settings of the site that ``nox -s docs`` builds."""

project = "vegseg"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title = "furo", "vegseg"
html_show_copyright = False
default_role = "py:obj"
myst_heading_anchors = 3
napoleon_use_ivar = True
autodoc_default_options = {"members": True, "imported-members": True, "member-order": "bysource"}
autodoc_inherit_docstrings = False
autodoc_typehints = "none"
