/*
 * Counts the commands and replies that pass over a Redis connection, in RESP2 or RESP3. Whether a
 * connection may be lent again is thus decided by its bytes, whatever the driver does with them.
 */
#include "client/python/extension/binding.h"

#include <ctype.h>

#define NAME_SIZE 48
#define MOST_ITEMS ((int64_t)1 << 40) /* beyond any real length, and far from an overflow */

/* One direction. Nesting needs no stack, since an aggregate only adds to the values still to come.
 */
struct stream {
    int64_t messages; /* that have ended */
    int64_t values;   /* still to come in this message; 0 between messages */
    int64_t bytes;    /* still to come in this string, with its line's end */
    int64_t number;   /* in this line so far */
    char type;        /* of this line; 0 before it begins */
    bool negative;
};

struct counter {
    PyObject head;
    PyObject *ignored; /* a set of b"COMMAND" and b"COMMAND SUBCOMMAND" */
    struct stream out;
    struct stream in;
    bool confused; /* by something other than commands and their replies, such as a push */
    int words;     /* of the command that is being sent, that have ended */
    size_t first_length;
    size_t name_length;
    char name[NAME_SIZE]; /* its first two words */
};

static void end_value(struct stream *stream)
{
    if (--stream->values == 0)
        stream->messages++;
}

/* False if the line is of no type that a reply may have. */
static bool end_line(struct stream *stream)
{
    int64_t number = stream->negative ? 0 : stream->number;
    char type = stream->type;
    stream->type = 0;
    if (strchr("$!=", type) && !stream->negative) {
        stream->bytes = number + 2;
        return number < MOST_ITEMS;
    }
    bool is_aggregate = strchr("*~%|", type);
    if (is_aggregate) /* an attribute is followed by the value that it describes */
        stream->values += type == '%' ? 2 * number : type == '|' ? 2 * number + 1 : number;
    end_value(stream);
    return is_aggregate ? stream->values < MOST_ITEMS : strchr("$+-:_,#(", type) != NULL;
}

/* Takes bytes up to the end of one line or string. Gives how many, or 0 if they make no sense. */
static size_t advance(struct stream *stream, const char *data, size_t length)
{
    if (stream->bytes) {
        size_t taken = (uint64_t)stream->bytes < length ? (size_t)stream->bytes : length;
        if ((stream->bytes -= (int64_t)taken) == 0)
            end_value(stream);
        return taken;
    }
    size_t at = 0;
    if (!stream->type) {
        stream->values += !stream->values;
        stream->number = 0;
        stream->negative = false;
        if (!(stream->type = data[at++]))
            return 0;
    }
    for (; at < length; at++) {
        if (data[at] == '\n')
            return end_line(stream) ? at + 1 : 0;
        if (data[at] >= '0' && data[at] <= '9' && stream->number < MOST_ITEMS)
            stream->number = stream->number * 10 + (data[at] - '0');
        stream->negative |= data[at] == '-' && !strchr("+-", stream->type);
    }
    return length;
}

/* Keeps what `bytes` of a word's `left` spell, in capitals. */
static void add_to_name(struct counter *self, const char *data, size_t bytes, int64_t left)
{
    for (size_t i = 0; i < bytes && (int64_t)i < left - 2 && self->name_length < NAME_SIZE; i++)
        self->name[self->name_length++] = (char)toupper((unsigned char)data[i]);
    if ((int64_t)bytes == left && self->words++ == 0) {
        self->first_length = self->name_length;
        if (self->name_length < NAME_SIZE)
            self->name[self->name_length++] = ' ';
    }
}

/* Adds the command's first word to a list, unless the command is ignored. */
static bool end_command(struct counter *self, PyObject **noticed)
{
    PyObject *first = PyBytes_FromStringAndSize(self->name, (Py_ssize_t)self->first_length);
    int found = first ? PySet_Contains(self->ignored, first) : -1;
    if (found == 0) {
        PyObject *both = PyBytes_FromStringAndSize(self->name, (Py_ssize_t)self->name_length);
        found = both ? PySet_Contains(self->ignored, both) : -1;
        Py_XDECREF(both);
    }
    if (found == 0)
        found = *noticed || (*noticed = PyList_New(0)) ? PyList_Append(*noticed, first) : -1;
    Py_XDECREF(first);
    self->words = 0;
    self->first_length = self->name_length = 0;
    return found >= 0;
}

/* Gives the names of the commands that end in these bytes and are not ignored, or None. */
static PyObject *counter_sent(struct counter *self, PyObject *object)
{
    SBPY_LOCK;
    Py_buffer data;
    if (PyObject_GetBuffer(object, &data, PyBUF_SIMPLE) < 0)
        return NULL;
    PyObject *noticed = NULL;
    bool failed = false;
    struct stream *out = &self->out;
    for (size_t at = 0, taken = 0; at < (size_t)data.len && !self->confused; at += taken) {
        const char *next = (const char *)data.buf + at;
        struct stream before = *out;
        /* A command is an array of strings. The server would take anything else as plain text. */
        bool fits = out->bytes || out->type || *next == (out->values ? '$' : '*');
        taken = fits ? advance(out, next, (size_t)data.len - at) : 0;
        if (before.bytes && self->words < 2)
            add_to_name(self, next, taken, before.bytes);
        failed = out->messages != before.messages && !end_command(self, &noticed);
        self->confused = !taken || failed;
    }
    PyBuffer_Release(&data);
    if (failed)
        Py_CLEAR(noticed);
    return noticed || failed ? noticed : Py_NewRef(Py_None);
}

static PyObject *counter_received(struct counter *self, PyObject *object)
{
    SBPY_LOCK;
    char *data = NULL;
    Py_ssize_t length = 0;
    if (PyBytes_AsStringAndSize(object, &data, &length) < 0)
        return NULL;
    for (size_t at = 0, taken = 0; at < (size_t)length && !self->confused; at += taken) {
        taken = advance(&self->in, data + at, (size_t)length - at);
        self->confused = !taken || self->in.messages > self->out.messages;
    }
    Py_RETURN_NONE;
}

static PyObject *counter_is_idle(struct counter *self, void *Py_UNUSED(closure))
{
    SBPY_LOCK;
    return PyBool_FromLong(!self->confused && !self->out.values && !self->in.values &&
                           self->in.messages == self->out.messages);
}

static PyObject *counter_commands(struct counter *self, void *Py_UNUSED(closure))
{
    SBPY_LOCK;
    return PyLong_FromLongLong(self->out.messages);
}

static PyObject *counter_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *ignored = NULL;
    if (!PyArg_ParseTuple(args, "O!:RespCounter", &PyFrozenSet_Type, &ignored))
        return NULL;
    struct counter *self = (struct counter *)PyType_GenericAlloc(type, 0);
    if (self)
        self->ignored = Py_NewRef(ignored);
    return (PyObject *)self;
}

static void counter_dealloc(struct counter *self)
{
    Py_DECREF(self->ignored);
    sbpy_free(self);
}

static PyMethodDef methods[] = {
    {"sent", SBPY_METHOD(counter_sent), METH_O, NULL},
    {"received", SBPY_METHOD(counter_received), METH_O, NULL},
    {0},
};

static PyGetSetDef properties[] = {
    {"is_idle", (getter)counter_is_idle, NULL,
     "Whether each command has had its whole reply, and nothing else has passed.", NULL},
    {"commands", (getter)counter_commands, NULL, "How many have been sent.", NULL},
    {0},
};

static PyType_Slot type_slots[] = {
    {Py_tp_new, counter_new},
    {Py_tp_dealloc, counter_dealloc},
    {Py_tp_methods, methods},
    {Py_tp_getset, properties},
    {0},
};

struct sbpy_type sbpy_resp_type = {.spec = {"slotbag._slotbag.RespCounter", sizeof(struct counter),
                                            0, Py_TPFLAGS_IMMUTABLETYPE, type_slots}};
