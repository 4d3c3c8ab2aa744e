/* What Python needs of the hook, through cffi. */
#ifndef CUPOOL_HOOK_API_H
#define CUPOOL_HOOK_API_H

/* Adds the hook's types and functions to this module. */
void cp_hook_publish(void);

#endif
