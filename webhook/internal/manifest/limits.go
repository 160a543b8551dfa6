package manifest

import (
	"fmt"

	"go.yaml.in/yaml/v3"
)

// The limits bound the time and the memory that one file can take. A value is a
// key, a scalar, a list or a map, and an alias counts as all that it stands for.
const (
	maxFileSize = 32 << 20
	// maxDepth is twice the depth of the deepest CRDs.
	maxDepth = 128
	// maxObjectValues is for a document, or for one item of a List.
	maxObjectValues = 250_000
	maxFileValues   = 2_000_000
	maxObjects      = 100_000
	// maxExpandedSize is for a file's text, once it is indented and its aliases are written out.
	maxExpandedSize = 64 << 20
)

// limitError says which limit a file has passed.
type limitError string

func (e limitError) Error() string { return string(e) }

var (
	errTooDeep        = limitError(fmt.Sprintf("maps and lists are nested past the limit of %d levels: flatten them", maxDepth))
	errObjectValues   = limitError(fmt.Sprintf("the object has more than the limit of %d values, counting what its aliases stand for: make it smaller", maxObjectValues))
	errFileValues     = limitError(fmt.Sprintf("the file has more than the limit of %d values: split it", maxFileValues))
	errTooManyObjects = limitError(fmt.Sprintf("the file has more than the limit of %d documents and list items: split it", maxObjects))
	errExpandedSize   = limitError(fmt.Sprintf("with its aliases and its indentation written out, the file is over the limit of %d MiB: split it", maxExpandedSize>>20))
)

// checkPunctuation refuses text that could hold twice maxFileValues, before a parser builds them all.
// Each value needs a mark of its own, or shares one with its key.
func checkPunctuation(text []byte) error {
	values := 0
	for i, b := range text {
		spaced := i+1 == len(text) || text[i+1] <= ' ' || text[i+1] > '~'
		switch {
		case b == ',' || spaced && (b == ':' || b == '?'):
			values += 2
		case b == '[' || b == '{' || spaced && b == '-':
			values++
		}
	}
	if values > 2*maxFileValues {
		return errFileValues
	}
	return nil
}

// budget counts what one file has used of the limits.
type budget struct {
	objects, values, size int
}

// spend counts a document, whose items count as objects of their own if it is a list.
// On an error it returns the node that passed a limit.
func (b *budget) spend(document *yaml.Node) (*yaml.Node, error) {
	items := itemsOf(document)
	if b.objects++; items != nil {
		b.objects += len(items.Content)
	}
	if b.objects > maxObjects {
		return document, errTooManyObjects
	}
	var walk func(node *yaml.Node, depth int, objectValues *int) (*yaml.Node, error)
	walk = func(node *yaml.Node, depth int, objectValues *int) (*yaml.Node, error) {
		if node.Kind == yaml.AliasNode {
			_, err := walk(node.Alias, depth, objectValues)
			return node, err
		}
		b.values, b.size, *objectValues = b.values+1, b.size+len(node.Value)+depth, *objectValues+1
		switch {
		case depth > maxDepth:
			return node, errTooDeep
		case *objectValues > maxObjectValues:
			return node, errObjectValues
		case b.values > maxFileValues:
			return node, errFileValues
		case b.size > maxExpandedSize:
			return node, errExpandedSize
		}
		for _, child := range node.Content {
			if node == items && depth <= 1 {
				objectValues = new(int)
			}
			if at, err := walk(child, depth+1, objectValues); err != nil {
				return at, err
			}
		}
		return nil, nil
	}
	return walk(document, 0, new(int))
}
