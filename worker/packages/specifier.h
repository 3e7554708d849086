/* Tests a version against a PEP 440 specifier, such as ">=1.2, !=1.4.*". An empty specifier matches every version. */
#pragma once

#include "worker/packages/version.h"

bool specifier_is_valid(const char *text);
/* Pre-releases match like any version; whether to take one is the resolver's choice. False if the text is invalid. */
bool specifier_matches(const char *text, const struct version *version);
bool specifier_names_prerelease(const char *text);
bool specifier_is_exact(const char *text); /* Whether a clause names one version. */
