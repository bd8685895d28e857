"""Processing of one CT scan: I/O, resampling, lung segmentation and nodule candidates."""

import lungbook.ct.io.gdcm_import  # noqa: F401
