"""The codecs whose entries refer to shared sections: `basis` for related materials, `pack` for few groups.

docs/reference/formats/shared-sections.md is the specification.
"""
