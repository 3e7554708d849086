/* Decides which IP addresses the worker may dial for a sandbox. No I/O. */
#pragma once

#include "common/base/address.h"
#include "common/base/host.h"

struct host address_to_host(const struct address *address);
/* It is public, or `allowed`, the operator's list, has that very address with its port. */
bool address_is_permitted(const struct address *address, const struct text_list *allowed);
