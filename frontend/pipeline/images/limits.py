"""What a request's images may cost before they are resized."""

MAX_IMAGES = 256
MAX_FILE_BYTES = 20 * 2**20
MAX_PIXELS = 2**26
"""Of one image, read from its header, so that a small file cannot unpack into gigabytes."""

MAX_EDGE = 2**16
"""In pixels. Resizing takes tens of bytes for each pixel of an edge, however thin the image is."""

MAX_JPEG_SCANS = 100
"""A progressive JPEG has about ten."""

MAX_DECODER_BYTES = 7 * MAX_PIXELS
"""To unpack one file. A progressive JPEG of a photo takes 7 bytes a pixel."""

MAX_DECODING_BYTES = 512 * 2**20
"""Over all of the images that a process is decoding and resizing at once. Others wait."""

MAX_REQUEST_PIXELS = 2**28
MAX_REQUEST_SCALED_PIXELS = 2**29
MAX_DOWNLOAD_BYTES = 64 * 2**20
MAX_DOWNLOAD_SECONDS = 10.0
"""The last four are over all of a request's images."""

MAX_REDIRECTS = 5
