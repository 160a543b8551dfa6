package manifest

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"go.yaml.in/yaml/v3"
)

// notJSONError marks a syntax error, after which the text may still be YAML.
type notJSONError struct{ error }

func readJSON(name string, text []byte) ([]*Object, error) {
	var documents []*Object
	var used budget
	s := &jsonScanner{text: text, decoder: json.NewDecoder(bytes.NewReader(text)), line: 1}
	s.decoder.UseNumber()
	for len(bytes.TrimLeft(text[s.offset:], " \t\r\n")) > 0 {
		start := s.offset
		node, err := s.value(0)
		if errors.Is(err, errTooDeep) {
			return nil, fmt.Errorf("%s:%d: %w", name, s.line, err)
		} else if err != nil {
			return nil, notJSONError{fmt.Errorf("%s:%d: %w", name, s.line, err)}
		}
		document := &Object{JSON: bytes.TrimSpace(text[start:s.offset]), file: name, node: node}
		if err := document.prepare(&used); err != nil {
			return nil, err
		}
		documents = append(documents, document)
	}
	return documents, nil
}

// jsonScanner builds the tree that the YAML parser would, which does not read all JSON. Only keys and text keep their value.
type jsonScanner struct {
	text    []byte
	decoder *json.Decoder
	// offset and line are those of the end of the last token.
	offset, line int
}

func (s *jsonScanner) token() (json.Token, error) {
	token, err := s.decoder.Token()
	if errors.Is(err, io.EOF) {
		return nil, io.ErrUnexpectedEOF
	}
	end := int(s.decoder.InputOffset())
	s.offset, s.line = end, s.line+newlines(s.text[s.offset:end])
	return token, err
}

func (s *jsonScanner) value(depth int) (*yaml.Node, error) {
	if depth > maxDepth {
		return nil, errTooDeep
	}
	token, err := s.token()
	if err != nil {
		return nil, err
	}
	node := &yaml.Node{Kind: yaml.ScalarNode, Line: s.line}
	switch token {
	case json.Delim('{'):
		node.Kind = yaml.MappingNode
	case json.Delim('['):
		node.Kind = yaml.SequenceNode
	default:
		node.Value, _ = token.(string)
		return node, nil
	}
	for s.decoder.More() {
		child, err := s.value(depth + 1)
		if err != nil {
			return nil, err
		}
		node.Content = append(node.Content, child)
	}
	_, err = s.token()
	return node, err
}
