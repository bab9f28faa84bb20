/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
#ifndef MADTUN_CM_RULES_H
#define MADTUN_CM_RULES_H

#include "madtun_cm.h"

int madtun_cm_init_rules(void);
void madtun_cm_destroy_rules(void);
/* It takes no lock, and does not sleep. */
bool madtun_cm_has_rule(const struct madtun_cm_rule *key);
long madtun_cm_handle_gid_ioctl(void __user *argument);
long madtun_cm_handle_rule_ioctl(unsigned int command, void __user *argument);

#endif
