"""Packs the top-level folders as parts of the one `fedbeam` package."""

from setuptools import find_packages, setup

FOLDERS = ("pipelines", "pipelines/runners", "protos", "transforms")
MAPPED = {f"fedbeam.{folder}".replace("/", "."): folder for folder in FOLDERS}

setup(
    packages=sorted({*find_packages(include=["fedbeam", "fedbeam.*"]), *MAPPED}),
    package_dir=MAPPED,
    package_data={"": ["py.typed", "*.proto", "*.pyi", "*.html"]},
    python_requires=">=3.11",
    # Ranges for the runtime alone. `make lock` pins them in requirements.txt and lock/.
    install_requires=[
        "aiohttp>=3.9",
        "apache-beam>=2.72",
        "cachetools>=5.3",
        "cloudpickle>=3",
        "cramjam>=2.8",
        "cryptography>=42",
        "dp-accounting>=0.4.3",
        "fastcrc>=0.5",
        "fsspec>=2025.3",
        "gcsfs>=2025.3",
        "google-auth>=2.20",
        "isal>=1.7",
        "jinja2>=3.1",
        "lazy-loader>=0.4",
        "matplotlib>=3.8",
        "ml-dtypes>=0.2",
        "msgspec>=0.18",
        "numpy>=1.25",
        "obstore>=0.12",
        "packaging>=22",
        "prometheus-client>=0.20",
        "protobuf>=4.25",
        "pyarrow>=16",
        "requests>=2.31",
        "safetensors>=0.4",
        "tensorboardX>=2.6",
        "tensorflow>=2.14",
        "threadpoolctl>=3.1",
        "tqdm>=4.66",
        "urllib3>=2",
    ],
    extras_require={
        "dask": ["apache-beam[dask]"],
        "dataflow": ["apache-beam[gcp]"],
        "s3": ["s3fs>=2025.3"],
    },
)
