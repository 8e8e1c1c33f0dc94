"""Sphinx's settings. `build.py` gathers the sources."""

project = "labkit"
html_title = "Distributed LLM fine-tuning"
extensions = ["myst_nb", "sphinx_copybutton"]
exclude_patterns = ["_static", "_extra", "_parts"]

nb_execution_mode = "off"  # the notebooks in executed/ have their outputs
nb_render_image_options = {"alt": "A chart made by the cell above"}
myst_enable_extensions = ["dollarmath", "colon_fence", "attrs_inline"]
myst_dmath_double_inline = True
myst_heading_anchors = 3
smartquotes = False  # or --flag becomes a dash
mathjax_path = "mathjax/tex-svg-full.js"

html_theme = "furo"
html_static_path = ["_static"]
html_extra_path = ["_extra"]
html_css_files = ["planner.css", "site.css"]
html_js_files = [("install.js", {"defer": "defer"})]
html_favicon = "_static/icon.svg"
html_copy_source = html_show_sourcelink = html_show_copyright = html_use_index = False
html_theme_options = {
    "light_css_variables": {
        "color-brand-primary": "#0072B2",
        "color-brand-content": "#0072B2",
        "color-brand-visited": "#0072B2",
    },
    "dark_css_variables": {
        "color-brand-primary": "#56B4E9",
        "color-brand-content": "#56B4E9",
        "color-brand-visited": "#56B4E9",
    },
    "top_of_page_buttons": [],
}
copybutton_selector = "div.cell_input div.highlight pre, section > div[class^=highlight] pre"
