"""Prints how many tests of a JUnit report passed and how many failed. Skipped ones count as neither."""

import sys
from xml.etree import ElementTree

outcomes = [{child.tag for child in case} for case in ElementTree.parse(sys.argv[1]).iter("testcase")]
failed = sum(bool(tags & {"failure", "error"}) for tags in outcomes)
passed = sum(not tags & {"failure", "error", "skipped"} for tags in outcomes)
print(passed, failed)
