title: lungbook
author: the lungbook contributors
copyright: "2027"
only_build_toc_files: true
execute:
  execute_notebooks: "off"  # papermill has run them.
repository:
  url: ""  # scripts/set_address.py sets it.
html:
  extra_footer: A study book. Not for clinical use.
launch_buttons:
  notebook_interface: jupyterlab
  binderhub_url: ""
sphinx:
  config:
    # The defaults, less sphinx_thebe, which loads a script from the network.
    extensions:
      - sphinx_togglebutton
      - sphinx_copybutton
      - myst_nb
      - jupyter_book
      - sphinx_comments
      - sphinx_external_toc
      - sphinx_design
      - sphinx_book_theme
      - sphinx_multitoc_numbering
      - sphinx.ext.autodoc
      - sphinx.ext.napoleon
    autodoc_member_order: bysource
    autodoc_preserve_defaults: true
    autodoc_typehints: description
    autodoc_typehints_description_target: documented_params
    napoleon_use_ivar: true
    default_role: code
    html_context:
      default_mode: auto
    mathjax_path: ../mathjax.js
    myst_heading_anchors: 3
    nb_render_markdown_format: commonmark
