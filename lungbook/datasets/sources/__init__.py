"""One module for each public dataset, named by the `source` of its manifest.

The module of a patch set defines `build_patch_set(manifest, output_directory)`.

The module of a dataset of whole scans defines two functions. Their last argument is the user's
selection: a list of parts, or a number of participants.

- `download_scans(manifest, selection)` returns the error message of each failed download.
- `build_tables(manifest, output_directory, selection)` writes the tables of the downloaded scans,
  and returns the number of scans.

The module of a cohort also defines `count_missing_scans(manifest)`.
"""
