/* Which physical page was at which address, and which page was copied to which. See history.h. */
#include "history.h"

/* A physical page that played a part from the moment `first` to the moment `last`. */
struct link {
    struct link *next;
    uint64_t page, first, last;
};

/* What is known of one page. Its span is the page's number. */
struct entry {
    struct span span;
    struct link *links;
    uint64_t search, searched_before; /* the last search that came here, and the latest copy that it considered */
};

static struct span *former_pages; /* by page of addresses: the physical pages that were mapped there */
static struct span *sources;      /* by physical page: the physical pages that were copied to it */
static uint64_t graphs, last_capture, searches;

static void forget(struct span **tree) {
    while (*tree) {
        struct entry *entry = (struct entry *)*tree;
        sim_tree_remove(tree, &entry->span);
        for (struct link *link = entry->links, *next; link; link = next) {
            next = link->next;
            free(link);
        }
        free(entry);
    }
}

void sim_history_add_graph(void) { graphs++; }

void sim_history_drop_graph(void) {
    if (--graphs) return;
    last_capture = 0;
    forget(&former_pages);
    forget(&sources);
}

void sim_history_see_capture(void) { last_capture = sim_new_id(); }

static struct entry *find(struct span *tree, uint64_t number) {
    return (struct entry *)sim_tree_overlap(tree, number, 1);
}

static struct link *links_of(struct span *tree, uint64_t number) {
    struct entry *entry = find(tree, number);
    return entry ? entry->links : NULL;
}

static void add_link(struct span **tree, uint64_t number, struct link model) {
    struct entry *entry = find(*tree, number);
    if (!entry && (entry = calloc(1, sizeof *entry))) {
        entry->span = (struct span){.start = number, .size = 1};
        sim_tree_insert(tree, &entry->span);
    }
    struct link *link = entry ? malloc(sizeof *link) : NULL;
    if (!link) {
        sim_violation(CUDA_ERROR_OUT_OF_MEMORY, "the host has no memory for the history of the mappings");
        return;
    }
    *link = model;
    link->next = entry->links;
    entry->links = link;
}

void sim_history_see_unmap(const struct region *region) {
    if (region->id > last_capture) return; /* no graph has seen this mapping */
    uint64_t now = sim_new_id();
    for (uint64_t at = region->span.start; at < span_end(&region->span); at += PAGE)
        add_link(&former_pages, at / PAGE,
                 (struct link){.page = sim_physical_page(region, at), .first = region->id, .last = now});
}

static void note_source(uint64_t page, uint64_t source, uint64_t now) {
    struct link *link = links_of(sources, page);
    while (link && link->page != source) link = link->next;
    if (link)
        link->last = now;
    else
        add_link(&sources, page, (struct link){.page = source, .first = now, .last = now});
}

void sim_history_see_copy(const struct region *to, uint64_t to_address, const struct region *from,
                          uint64_t from_address, uint64_t size) {
    if (!last_capture || to->type != REGION_MAPPED || from->type != REGION_MAPPED) return;
    if (to_address % PAGE != from_address % PAGE) return; /* a graph would not find these bytes where they were */
    uint64_t now = sim_new_id(), first = sim_physical_page(to, to_address),
             last = sim_physical_page(to, to_address + size - 1);
    for (uint64_t page = first; page <= last; page++)
        note_source(page, sim_physical_page(from, from_address) + (page - first), now);
}

/* Whether `page` is `original`, or got its data by copies that ran one after the other between the two moments. */
static bool descends_from(uint64_t page, uint64_t original, uint64_t after, uint64_t before) {
    if (page == original) return true;
    struct entry *entry = find(sources, page);
    if (!entry || (entry->search == searches && entry->searched_before >= before)) return false;
    entry->search = searches;
    entry->searched_before = before;
    for (const struct link *copy = entry->links; copy; copy = copy->next) {
        if (copy->last < after || copy->first >= before) continue;
        if (descends_from(copy->page, original, after, copy->last < before ? copy->last : before)) return true;
    }
    return false;
}

static bool is_same_page(const struct region *region, uint64_t address, uint64_t issued) {
    const struct link *former = links_of(former_pages, address / PAGE);
    while (former && !(former->first < issued && issued < former->last)) former = former->next;
    searches++;
    return former && descends_from(sim_physical_page(region, address), former->page, issued, UINT64_MAX);
}

bool sim_is_same_memory(const struct region *region, uint64_t address, uint64_t size, uint64_t issued,
                        uint64_t launched) {
    if (region->id < issued) return true;
    if (region->id > launched || region->type != REGION_MAPPED || region->reservation_id > issued) return false;
    for (uint64_t at = address / PAGE * PAGE; at < address + size; at += PAGE)
        if (!is_same_page(region, at, issued)) return false;
    return true;
}
