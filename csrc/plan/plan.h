/* Static memory plans. A buffer lives over [lower, upper), and two that are alive at once may not share a byte.
 *
 * The caller checks the input: lower <= upper, size >= 0, alignment >= 1, and the sizes, each with its padding, sum to
 * less than 2^63. The same input always takes the same steps; the clock only decides where they stop.
 *
 * cffi reads this file, so it holds declarations only. */

typedef struct {
    int32_t count;
    const int64_t *lower, *upper, *size, *alignment;
} plan_input;

/* Shared with the thread that watches a search. */
typedef struct {
    volatile int stop;      /* set by the watcher: return the best plan so far */
    volatile int64_t best;  /* bytes of the best plan so far, or 0 before the first */
    volatile int64_t bound; /* no plan is smaller */
} plan_progress;

enum { PLAN_OK, PLAN_NO_MEMORY };

/* Give each buffer an offset in one arena. */
int plan_offsets(const plan_input *input, double seconds, plan_progress *progress, int64_t *offset);

/* Give each buffer the number of a blob, which is as large as its largest member. Numbers are less than `count`. */
int plan_blobs(const plan_input *input, double seconds, plan_progress *progress, int64_t *blob);

/* The sizes below which no arena, and no set of blobs, can go. */
int plan_bounds(const plan_input *input, int64_t *arena, int64_t *blobs);

/* Find two buffers that share a byte while both are alive. `pair` is {-1, -1} when there are none. */
int plan_find_clash(const plan_input *input, const int64_t *offset, int32_t pair[2]);

/* Numbers, or else CSV cells that are each followed by a line feed, with their quotes in pairs. */
typedef struct {
    const int64_t *numbers;
    const char *text;
} plan_column;

enum { PLAN_NUMBER_WIDTH = 21 }; /* with a sign and a separator */

/* Write CSV rows, moving each column past them. Returns their length. */
int64_t plan_write_rows(plan_column *columns, int32_t width, int32_t rows, char *out);
