/* Redirects a function in this process's own copy of a library. The file on disk does not change. */
#include "sim.h"

#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

#if defined(__x86_64__)
/* endbr64; jmp *0(%rip) */
static const unsigned char JUMP[] = {0xF3, 0x0F, 0x1E, 0xFA, 0xFF, 0x25, 0, 0, 0, 0};
#elif defined(__aarch64__)
/* bti c; ldr x16, .+8; br x16 */
static const uint32_t JUMP[] = {0xD503245F, 0x58000050, 0xD61F0200};
#else
#error "the simulator supports x86-64 and aarch64"
#endif

int cusim_redirect(void *from, size_t size, void *to) {
    char *code = from, *end = code + sizeof JUMP + sizeof to;
    if (size < (size_t)(end - code)) return ENOSPC;
    char *page = code - (uintptr_t)code % (uintptr_t)sysconf(_SC_PAGESIZE);
    if (mprotect(page, (size_t)(end - page), PROT_READ | PROT_WRITE | PROT_EXEC)) return errno;
    memcpy(code, JUMP, sizeof JUMP);
    memcpy(code + sizeof JUMP, &to, sizeof to);
    __builtin___clear_cache(code, end);
    return mprotect(page, (size_t)(end - page), PROT_READ | PROT_EXEC) ? errno : 0;
}
