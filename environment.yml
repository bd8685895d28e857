# conda env create -f environment.yml && conda activate lungbook && lungbook build
name: lungbook
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.12
  - pytorch>=2.11,<2.14
  - monai>=1.5.2,<1.7
  - jupyterlab>=4.4,<5
  - ipywidgets>=8.1,<9
  - papermill>=2.6,<3
  - seaborn>=0.13.2,<0.14
  - scikit-learn>=1.6,<2
  - jsonschema>=4.20,<4.25
  - pip
  - pip:
      - --editable .
