// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/* The module is one translation unit, because parsing the kernel's headers dominates its build. */
#include "gid_query.c"
#include "rules.c"
#include "steering.c"
