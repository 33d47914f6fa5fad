"""The files that a run writes about itself."""

from scratchnet.plumbing.files import Output

PAGE = Output("report", rb"\s*<!doctype html>.{,400}<title>scratchnet: ")
FACTS = Output("JSON result", rb'\{\s*"verdict": "\w+",\s*"passed": \w+,\s*"counts": ')
