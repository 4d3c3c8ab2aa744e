/* The end of a graph, and of the user objects that it owns. */
#include "history.h"
#include "work.h"

static struct user_object *dead;

void sim_release_user_object(struct user_object *object, unsigned count) {
    object->references -= count;
    if (object->references) return;
    sim_close(KIND_USER_OBJECT, object->handle);
    object->next_dead = dead;
    dead = object;
}

void sim_run_destructors(void) {
    while (dead) {
        struct user_object *object = dead;
        dead = object->next_dead;
        sim_begin_callback();
        object->destructor(object->argument);
        sim_end_callback();
        free(object);
    }
}

void sim_drop_graph(struct graph *graph) {
    if (--graph->references) return;
    for (struct share *share = graph->shares, *next; share; share = next) {
        next = share->next;
        share->object->held_by_graphs -= share->count;
        sim_release_user_object(share->object, share->count);
        free(share);
    }
    for (size_t i = 0; i < graph->count; i++)
        if (graph->nodes[i].op.type == OP_TASK) free(graph->nodes[i].op.compute.task);
    free(graph->nodes);
    free(graph);
    sim_history_drop_graph();
}
