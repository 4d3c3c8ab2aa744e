/* What Python needs of the hook, through cffi. */
#pragma once

/* Adds the hook's types and functions to this module. */
void cp_hook_publish(void);
